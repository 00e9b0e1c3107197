"""Lets ``python setup.py`` and old versions of pip find the metadata in pyproject.toml."""

from setuptools import setup

setup()
