task: quiz_answer
dataset_path: json
dataset_kwargs:
  data_files:
    test: quiz.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs:
  until: ["Question:", "."]
  max_gen_toks: 16
  do_sample: false
metric_list:
  - metric: exact_match
