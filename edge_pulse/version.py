"""This software's version, which devices report. A test holds it to the package's."""

VERSION = "0.2.0"
