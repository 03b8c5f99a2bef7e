"""Benchmarks of qconvert and comparable libraries, measured in the same run: python -m benchmarks --help"""
