"""Speed that wraps the step from outside. All calls into torch's private parts are here."""
