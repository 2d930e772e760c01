"""Reports: built once as plain data, then shown in the terminal, as Markdown, as a page or as a chart."""
