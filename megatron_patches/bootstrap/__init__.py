"""This folder goes on a script's PYTHONPATH, so it holds nothing but sitecustomize."""
