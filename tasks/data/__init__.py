"""The built-in datamodules, each under the name of its choice in conf/data, and what they share.

``records`` streams the rows of files, and ``tables`` reads them into memory. ``labels`` turns labels into
targets, and ``images`` turns image files into inputs.
"""
