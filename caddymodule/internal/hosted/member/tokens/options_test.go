package tokens

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func writeFile(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "key.pem")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

func writeKey(t *testing.T, key any) string {
	t.Helper()
	der, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	return writeFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
}

// newOptions returns options with a new key, for each family of methods.
func newOptions(t *testing.T) map[string]Options {
	t.Helper()
	rsaKey, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	_, edKey, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(t, err)
	cert, ecKey, _ := rig.SelfSigned(t, "jwt")
	return map[string]Options{
		"simple": "simple",
		"RS256":  Options("jwt,sign-method=RS256,priv-key=" + writeKey(t, rsaKey)),
		"PS256":  Options("jwt,sign-method=PS256,priv-key=" + writeKey(t, rsaKey)),
		"ES256":  Options("jwt,sign-method=ES256,ttl=1h,priv-key=" + ecKey + ",pub-key=" + cert),
		"EdDSA":  Options("jwt,sign-method=EdDSA,priv-key=" + writeKey(t, edKey)),
		"HS256":  Options("jwt,sign-method=HS256,priv-key=" + writeFile(t, []byte(rand.Text()))),
	}
}

func TestBadOptionsAreRefusedWithTheCauseAndNoSecret(t *testing.T) {
	const secret = "c2VjcmV0"
	_, key, _ := rig.SelfSigned(t, "jwt")
	stranger, _, _ := rig.SelfSigned(t, "stranger")
	const es256 = "jwt,sign-method=ES256,priv-key="
	for options, cause := range map[string]string{
		secret:                                  "must be simple, or jwt",
		"simple,ttl=1m":                         "must be simple, or jwt",
		"jwt," + secret:                         "setting 1 after jwt",
		"jwt,ttl=1m," + secret + "=":            "setting 2 after jwt",
		"jwt,key=" + secret:                     `no setting "key"`,
		"jwt,ttl=1m,ttl=2m":                     "ttl is given twice",
		"jwt,priv-key=" + key:                   "sign-method must be",
		"jwt,sign-method=none,priv-key=" + key:  "sign-method must be",
		"jwt,sign-method=ES256,pub-key=" + key:  "priv-key is missing",
		"jwt,sign-method=RS256,priv-key=" + key: "not a private key for RS256",
		"jwt,sign-method=ES384,priv-key=" + key: "not a private key for ES384",
		es256 + key + ",ttl=soon":               "ttl must be",
		es256 + key + ",ttl=0s":                 "ttl must be",
		es256 + secret:                          "priv-key names cannot be used: no such file",
		es256 + "absent.pem":                    "absent.pem: no such file",
		es256 + writeFile(t, nil):               "it is empty",
		es256 + writeFile(t, []byte(secret)):    "not a private key for ES256",
		es256 + key + ",pub-key=absent.pem":     "pub-key names cannot be used",
		es256 + key + ",pub-key=" + stranger:    "pub-key does not go with priv-key",
	} {
		_, err := Options(options).Load()
		require.ErrorContains(t, err, "auth_token: ", options)
		require.ErrorContains(t, err, cause, options)
		require.NotContains(t, err.Error(), secret)
	}
	require.NoError(t, Options(es256+"absent.pem").Check(), "Check reads no file")
}
