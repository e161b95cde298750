name: chain
budget: null  # the whole block
width: null
