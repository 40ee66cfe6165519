"""Files on a disk or in object storage: their formats, and replacing them so that a kill loses nothing."""
