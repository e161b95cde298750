# @package _global_
# Redraw paper_figures/ from the result files in it.
study: paper_figures

paper:
  folder: paper_figures
  add: null  # NAME:RUN_FOLDER, or a list of them; each run's result files are first copied to folder/NAME
  width: null  # column (3.25 inches) or page (6.75); null is a column for one panel and the page for more
  titles: true  # false leaves them off, for figures that get a caption
