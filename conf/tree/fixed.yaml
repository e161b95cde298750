name: fixed
budget: null  # every node that the widths make
width: [3, 2, 1, 1]  # children per node, by depth
