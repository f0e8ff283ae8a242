package tokens

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"go.etcd.io/etcd/server/v3/auth"
	"go.uber.org/zap"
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

// A Signer is how a member makes tokens. The zero value is simple tokens.
type Signer struct {
	method jwt.SigningMethod
	key    any
	// digest is of the key's file.
	digest [sha256.Size]byte
}

// Load reads the keys, and reports whatever would keep etcd from using them.
func (o Options) Load() (Signer, error) {
	s, err := o.load()
	if err != nil {
		return Signer{}, fmt.Errorf("auth_token: %w", err)
	}
	return s, nil
}

func (o Options) load() (Signer, error) {
	settings, err := o.parse()
	if settings == nil {
		return Signer{}, err
	}
	private, err := readKey(privateKey, settings[privateKey])
	if err != nil {
		return Signer{}, err
	}
	s := Signer{method: jwt.GetSigningMethod(settings[signMethod]), digest: sha256.Sum256(private)}
	if s.key, err = parseKey(s.method, private); err == nil {
		// Only signing shows a key on the wrong curve.
		_, err = s.sample()
	}
	if err != nil {
		return Signer{}, fmt.Errorf("priv-key is not a private key for %s: %w", s.method.Alg(), err)
	}
	if path, given := settings[publicKey]; given {
		if _, err := readKey(publicKey, path); err != nil {
			return Signer{}, err
		}
		if _, err := auth.NewTokenProvider(zap.NewNop(), string(o), nil, 0); err != nil {
			return Signer{}, fmt.Errorf("pub-key does not go with priv-key: %w", err)
		}
	}
	return s, nil
}

// readKey quotes the path only if it has an extension, which a key that was given
// in its place does not.
func readKey(setting, path string) ([]byte, error) {
	key, err := os.ReadFile(path)
	if failure, ok := errors.AsType[*fs.PathError](err); ok && filepath.Ext(path) == "" {
		err = failure.Err
	}
	if err == nil && len(key) == 0 {
		err = errors.New("it is empty")
	}
	if err != nil {
		return nil, fmt.Errorf("the file that %s names cannot be used: %w", setting, err)
	}
	return key, nil
}

func parseKey(method jwt.SigningMethod, file []byte) (any, error) {
	switch method.(type) {
	case *jwt.SigningMethodRSA, *jwt.SigningMethodRSAPSS:
		return jwt.ParseRSAPrivateKeyFromPEM(file)
	case *jwt.SigningMethodECDSA:
		return jwt.ParseECPrivateKeyFromPEM(file)
	case *jwt.SigningMethodEd25519:
		return jwt.ParseEdPrivateKeyFromPEM(file)
	}
	// An HMAC key is the file's bytes.
	return file, nil
}

func (s Signer) simple() bool { return s.method == nil }

// sample returns a JWT that names no user, and so has no right to any key. Its
// lifetime allows for as much difference between clocks as etcd's own tokens do.
// A simple token cannot be made up, so its sample is an invalid one.
func (s Signer) sample() (string, error) {
	if s.simple() {
		return invalidToken, nil
	}
	claims := jwt.MapClaims{"username": "", "revision": 0, "exp": time.Now().Add(auth.DefaultTTL).Unix()}
	return jwt.NewWithClaims(s.method, claims).SignedString(s.key)
}
