# A GPT of about 350 million parameters on your own corpus. Make data/corpus_text_document.bin and
# .idx with Megatron-LM's tools/preprocess_data.py, using the same tokenizer files.
#   failslow-run --config configs/corpus.yaml
format: 1
tp: 1
pp: 2
data_path: data/corpus_text_document
vocab_file: data/gpt2-vocab.json
merge_file: data/gpt2-merges.txt
split: 949,50,1
layers: 24
hsize: 1024
heads: 16
seq_length: 1024
max_positions: 1024
vocab_size: 50257
micro_batch_size: 4
global_batch_size: 512
precision: bf16
iter: 100000
