#include "text/reply/m3_arguments.h"

#include <utility>

#include "text/reply/block_reader.h"

namespace dunlin::reply {
namespace {

constexpr std::string_view kItem = "item";

}  // namespace

M3Arguments::M3Arguments(SchemaIndex& schemas, Schema parameters, DeltaSink& sink) : schemas_(schemas) {
  open_.push_back({.schema = std::move(parameters)});
  start_children(Form::kObject, sink);
}

void M3Arguments::open(std::string_view key, DeltaSink& sink) {
  if (!deferred_.empty()) {
    if (!deferred_open_.empty() || key == kItem) return defer_open(key);
    replay(Form::kObject, sink);
  }
  Element& parent = open_.back();
  if (parent.form == Form::kChildless) {
    const std::optional<Form> form = form_of(parent, key);
    if (!form) return defer_open(key);
    start_children(*form, sink);
  }
  Element child{.key = std::string(key)};
  if (parent.children > 0) sink.arguments(",");
  if (parent.form == Form::kArray) {
    child.schema = schemas_.item(parent.schema, parent.children);
  } else {
    child.schema = schemas_.member(parent.schema, child.key);
    sink.arguments('"' + json_escaped(key) + "\":");
  }
  ++parent.children;
  value_ = M3Value(kMaxArgumentDepth - open_.size());
  open_.push_back(std::move(child));
}

void M3Arguments::text(std::string_view text, DeltaSink& sink) {
  if (deferred_.empty()) return value_.push(text, open_.back().schema, sink);
  if (deferred_.back().kind != Event::Kind::kText) deferred_.push_back({Event::Kind::kText});
  deferred_.back().text += text;
}

void M3Arguments::close(DeltaSink& sink) {
  if (!deferred_open_.empty()) {
    deferred_open_.pop_back();
    return deferred_.push_back({Event::Kind::kClose});
  }
  if (!deferred_.empty()) replay(Form::kArray, sink);
  const Element element = std::move(open_.back());
  open_.pop_back();
  if (element.form == Form::kChildless) {
    value_.close(element.schema, sink);
  } else {
    value_ = M3Value();
    sink.arguments(element.form == Form::kArray ? "]" : "}");
  }
  if (!open_.empty() && open_.back().form == Form::kObject) {
    schemas_.narrow(open_.back().schema, element.key, value_.text());
  }
}

std::optional<M3Arguments::Form> M3Arguments::form_of(const Element& parent, std::string_view first_key) const {
  const bool array = parent.schema.admits(Type::kArray);
  if (array != parent.schema.admits(Type::kObject)) return array ? Form::kArray : Form::kObject;
  if (first_key != kItem) return Form::kObject;
  if (!parent.only_items) return std::nullopt;
  return *parent.only_items ? Form::kArray : Form::kObject;
}

void M3Arguments::start_children(Form form, DeltaSink& sink) {
  open_.back().form = form;
  sink.arguments(form == Form::kArray ? "[" : "{");
}

void M3Arguments::defer_open(std::string_view key) {
  if (!deferred_open_.empty() && key != kItem) deferred_[deferred_open_.back()].only_items = false;
  deferred_open_.push_back(deferred_.size());
  deferred_.push_back({.kind = Event::Kind::kOpen, .text = std::string(key)});
}

// Each deferred element is whole by now, so none is deferred again.
void M3Arguments::replay(Form form, DeltaSink& sink) {
  start_children(form, sink);
  for (const Event& event : std::exchange(deferred_, {})) {
    if (event.kind == Event::Kind::kOpen) {
      open(event.text, sink);
      open_.back().only_items = event.only_items;
    } else if (event.kind == Event::Kind::kText) {
      text(event.text, sink);
    } else {
      close(sink);
    }
  }
}

}  // namespace dunlin::reply
