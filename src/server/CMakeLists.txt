dunlin_library(server
  SOURCES api.cc chat_format.cc conversation.cc generation.cc http.cc metrics.cc reply.cc reply_text.cc
          request_fields.cc request_json.cc served_model.cc whole_reply.cc
          anthropic_answer.cc anthropic_conversation.cc anthropic_request.cc anthropic_tools.cc
          openai_answer.cc openai_conversation.cc openai_logprobs.cc openai_message.cc openai_request.cc
          responses_answer.cc responses_custom_input.cc responses_input.cc responses_request.cc responses_tools.cc
  USES dunlin_base dunlin_text beast OpenSSL::Crypto prometheus-cpp::core)

# The chat page's files become string literals. That is done while configuring, as the linters build nothing.
file(GLOB page_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} page/*.html page/*.css page/*.js page/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
foreach(name IN LISTS page_files)
  file(READ ${name} text)
  string(REPLACE page/index.html "" path ${name})
  string(APPEND page_literals "File{\"/${path}\", R\"page(${text})page\"},\n")
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "@page_literals@" @ONLY)
target_sources(dunlin_server PRIVATE page.cc)
set_source_files_properties(page.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
