// Gets each program to pick convolt for the work that it is good at. A plugin is registered last of all.
#pragma once

#include "ggml_abi.h"

// What kind of device to claim to be.
int device_type(void);
// Returns whether it had to register the plugin itself.
bool take_precedence(Registry *);
