name: ddtree
budget: 16
width: null  # as many candidates per position as the budget can use
