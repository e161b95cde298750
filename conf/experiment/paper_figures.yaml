# @package _global_
# Redraw paper_figures/ from the result files in it.
study: paper_figures

paper:
  folder: paper_figures
  add: null  # NAME:RUN_FOLDER, or a list of them; each run's result files are first copied to folder/NAME
