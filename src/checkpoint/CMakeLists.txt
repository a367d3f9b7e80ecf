dunlin_library(checkpoint
  SOURCES checkpoint.cc dummy_weights.cc file_weights.cc quantization.cc read_config.cc rotary.cc safetensors.cc
          settings.cc tensor_names.cc tensor_store.cc weight_source.cc
  USES dunlin_base)
