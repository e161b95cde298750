# @package tree
# For +experiment=diagnose: the rounds that the recording's server ran.
name: served
budget: null
width: null
