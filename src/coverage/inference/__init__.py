"""`init`: infers a policy from a sample."""
