dunlin_test(checkpoint SOURCES config_test.cc safetensors_test.cc USES dunlin_checkpoint)
