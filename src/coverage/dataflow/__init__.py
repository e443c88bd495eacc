"""The one Bytewax dataflow. No other package imports Bytewax."""
