package tokens

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

// Options are the value of etcd's --auth-token. Empty means simple tokens.
type Options string

// Simple is etcd's default.
const Simple Options = "simple"

// The settings that may follow "jwt".
const (
	signMethod = "sign-method"
	privateKey = "priv-key"
	publicKey  = "pub-key"
	lifetime   = "ttl"
)

var settingNames = []string{signMethod, privateKey, publicKey, lifetime}

// Check reports the mistakes that show without reading a file.
func (o Options) Check() error {
	if _, err := o.parse(); err != nil {
		return fmt.Errorf("auth_token: %w", err)
	}
	return nil
}

// parse returns no settings for simple tokens. Its errors quote no value, as a
// key may have been given in place of its file.
func (o Options) parse() (map[string]string, error) {
	if o == "" || o == Simple {
		return nil, nil
	}
	parts := strings.Split(string(o), ",")
	if parts[0] != "jwt" {
		return nil, errors.New("it must be simple, or jwt,sign-method=<method>,priv-key=<file>")
	}
	settings := map[string]string{}
	for i, part := range parts[1:] {
		name, value, _ := strings.Cut(part, "=")
		_, repeated := settings[name]
		switch {
		case value == "" || strings.Contains(value, "="):
			return nil, fmt.Errorf("setting %d after jwt is not of the form name=value", i+1)
		case !slices.Contains(settingNames, name):
			return nil, fmt.Errorf("there is no setting %q; use %s", name, strings.Join(settingNames, ", "))
		case repeated:
			return nil, fmt.Errorf("%s is given twice", name)
		}
		settings[name] = value
	}
	if method := jwt.GetSigningMethod(settings[signMethod]); method == nil || method == jwt.SigningMethodNone {
		return nil, errors.New("sign-method must be a JWT algorithm, such as RS256, PS256, ES256, EdDSA or HS256")
	}
	if settings[privateKey] == "" {
		return nil, errors.New("priv-key is missing; without it a member can neither take logins nor expire leases")
	}
	if text, given := settings[lifetime]; given {
		if ttl, err := time.ParseDuration(text); err != nil || ttl <= 0 {
			return nil, errors.New("ttl must be a positive duration, such as 10m")
		}
	}
	return settings, nil
}
