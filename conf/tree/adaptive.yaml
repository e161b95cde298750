name: adaptive
budget: null  # the fastest on this device, measured at the start
width: null
