"""Options on the command line and in a table of cases."""
