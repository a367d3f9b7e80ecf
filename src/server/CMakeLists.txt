dunlin_library(server
  SOURCES api.cc conversation.cc http.cc metrics.cc openai_answer.cc openai_conversation.cc openai_logprobs.cc
          openai_request.cc reply.cc request_json.cc served_model.cc
  USES dunlin_base dunlin_text beast OpenSSL::Crypto prometheus-cpp::core)
