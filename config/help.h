/* --help, from the tables. */
#pragma once

#include "config/settings.h"

void td_print_help(void);
void td_print_command_help(const td_command_info *command);
