dunlin_library(checkpoint
  SOURCES checkpoint.cc dummy_weights.cc file_weights.cc quantization.cc read_config.cc rotary.cc safetensors.cc
          settings.cc tensor_names.cc tensor_store.cc weight_source.cc
          hub.cc hub_api.cc hub_cache.cc hub_download.cc hub_settings.cc
  USES dunlin_base dunlin_io OpenSSL::Crypto)
