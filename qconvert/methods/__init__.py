"""Passes: functions that transform a matrix, fit its scales, round it, or correct what rounding lost.

`pipeline` runs them in that order. Decoding never depends on which ran.
"""
