"""Request and response formats, for HTTP and batch files alike. Each dialect has a folder."""
