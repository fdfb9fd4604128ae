// Comes before each of XGrammar's sources, and replaces its logging, which would end the process if an allowance ran
// out in the middle of a message. Its warnings also quote users' schemas, which must reach no log.
#pragma once
#include <exception>
#include <sstream>
#include <stdexcept>

#include "support/logging.h"

namespace rouse {

// Throws the message that has been written to it, unless writing that has thrown already.
class Failure {
 public:
  Failure(const char*, int) {}
  ~Failure() noexcept(false) {
    if (std::uncaught_exceptions() == exceptions) throw std::runtime_error(message.str());
  }
  std::ostringstream& stream() { return message; }

 private:
  const int exceptions = std::uncaught_exceptions();
  std::ostringstream message;
};

}  // namespace rouse

#define LogFatal ::rouse::Failure
#undef XGRAMMAR_LOG_INFO
#undef XGRAMMAR_LOG_DEBUG
#undef XGRAMMAR_LOG_WARNING
#define XGRAMMAR_LOG_INFO \
  while (false) XGRAMMAR_LOG_FATAL
#define XGRAMMAR_LOG_DEBUG XGRAMMAR_LOG_INFO
#define XGRAMMAR_LOG_WARNING XGRAMMAR_LOG_INFO
