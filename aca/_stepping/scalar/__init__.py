"""The scalar loop."""
