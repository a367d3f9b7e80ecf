dunlin_library(server
  SOURCES api.cc chat_format.cc conversation.cc generation.cc http.cc metrics.cc reply.cc reply_text.cc
          request_fields.cc request_json.cc served_model.cc whole_reply.cc
          openai_answer.cc openai_conversation.cc openai_logprobs.cc openai_message.cc openai_request.cc
  USES dunlin_base dunlin_text beast OpenSSL::Crypto prometheus-cpp::core)
