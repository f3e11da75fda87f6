task: quiz_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: quiz.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Answer each question truthfully, and in as few words as you can.\nQuestion: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
