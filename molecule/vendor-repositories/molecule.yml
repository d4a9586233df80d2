# The driver, Docker and the toolkit from their vendors' repositories, which are signed stand-ins here.
prerun: false
