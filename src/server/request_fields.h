#pragma once

#include <cstddef>
#include <string_view>

#include "server/conversation.h"
#include "server/request_json.h"
#include "server/served_model.h"

// Fields that mean the same in several protocols. Everything here throws an ApiError for a bad one.
namespace dunlin {

constexpr size_t kMaxItems = 100'000;  // messages, parts of a message, tools, and calls of a message

// For a field that would change the answer. `when` says which of its values are meant.
[[noreturn]] void refuse_unbuilt(const Field& field, std::string_view when = {});

// The model's defaults, and the body's fields for sampling and stopping, under vLLM's names.
ReplyOptions read_sampling(const Field& body, const ServedModel& model);

// A string or a list of them.
void read_stop_strings(const Field& stop, const ServedModel& model, ReplyOptions& options);

// A call's arguments: an object, or one as JSON text.
Json read_arguments(const Field& arguments);

// The body's chat_template_kwargs, thinking (with budget_tokens) and thinking_token_budget, and the protocol's field
// for effort.
void read_thinking(const Field& body, const Field& effort, Conversation& conversation);

// The defaults for those of every request. `variables` is an object like chat_template_kwargs.
void read_default_variables(const Field& variables, ChatSettings& settings);

// A JSON schema, or one as JSON text.
ContentFormat read_schema_format(const Field& schema);

}  // namespace dunlin
