"""`report.html`: one file that opens offline, and stays small for any number of photos."""
