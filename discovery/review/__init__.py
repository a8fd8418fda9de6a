"""`taxoscope review`: a local web page on which a run of `discover` is put right."""
