path: null  # a file or a list of files; it wins over `sets`, and with neither the built-in prompts run
sets: []  # by hub name: gsm8k, math500, aime24, aime25, humaneval, mbpp, mtbench, alpaca, swebench
limit: null  # rows per file or set
shuffle: null  # a seed, which makes `limit` a random sample; null takes the first rows
turns: 1  # user turns per row, or with logged answers the assistant's last ones; null is all
field: null  # found by its name unless given
encoding: null  # found from the file unless given
chat: true  # false passes text to the model as it is
chat_template_kwargs:
  enable_thinking: null  # true or false; null leaves it to the template
row_settings: false  # true uses each row's own sampling and template settings
answers: generated  # logged scores each row's own answer
