"""Alert rules, and the delivery of alerts to webhooks."""
