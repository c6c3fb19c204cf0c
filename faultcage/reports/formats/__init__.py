"""Report files: JUnit XML, Markdown, HTML and reproducer scripts."""
