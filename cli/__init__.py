"""Commands, terminal tables and the HTML report."""
