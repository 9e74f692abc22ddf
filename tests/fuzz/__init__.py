"""Fuzzes our parsers. Run it as: PYTHONPATH=tests python -m fuzz --help"""
