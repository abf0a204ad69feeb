from tilewise.language.python.user_code import captured_variables as captured_variables  # FORWARD
from tilewise.language.python.user_code import defaults_of as defaults_of  # FORWARD
