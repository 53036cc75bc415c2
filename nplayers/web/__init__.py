"""A program for browsers and Node: its C as WebAssembly, inside an ES module or a page."""
