#pragma once

#include <stdexcept>

#include "plait/core/export.h"

namespace plait {

/// The base of everything Plait throws. Its message is one line that names the cause.
class PLAIT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or option is out of range.
class PLAIT_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// An option has an unknown name, or a value of the wrong type.
class PLAIT_API InvalidType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// A checkpoint is missing, damaged or unsupported.
class PLAIT_API CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A file or folder could not be written or read back: the disk is full, say, or someone else holds the folder.
class PLAIT_API DiskError : public Error {
 public:
  using Error::Error;
};

/// The work does not fit in the memory that this process may use.
class PLAIT_API OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace plait
