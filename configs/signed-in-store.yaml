# From an object store to an object store, signed. Needs the extras `s3` and `sign`.
# MODEL_STORE is a URL such as s3://models; the store's keys come from the AWS_ variables.
checkpoint: ${MODEL_STORE}/runs/checkpoint-500
base: ${MODEL_STORE}/bases/llama
sign:
  private_key: ${RELEASE_KEY_FILE}
output: ${MODEL_STORE}/releases/{name}/{id}
latest: ${MODEL_STORE}/releases/{name}/latest
