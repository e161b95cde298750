path: null  # a file or a list of files; null is the built-in set
limit: null  # prompts per file
field: null  # found by its name unless given
chat: true  # false passes text to the model as it is
chat_template_kwargs: {}
