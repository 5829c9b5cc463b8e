"""Build step that puts patched copies of MXNet and GluonCV into this package's wheel."""
