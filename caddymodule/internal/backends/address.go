package backends

import (
	"bytes"
	"errors"
	"net"
	"net/url"
	"regexp"
	"strings"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	maxValue = 64 << 10
	maxHost  = 255
)

var (
	errForm = errors.New("it is not host:port, an http(s) URL, or the JSON of a known registry")
	errSize = errors.New("it is over 64 KiB")
	// hostText is stricter than netip, which takes any bytes for an IPv6 zone.
	hostText    = regexp.MustCompile(`^[\w.:%-]+$`)
	schemePorts = map[string]string{"http": "80", "h2c": "80", "https": "443"}
)

// An address is where one backend listens.
type address struct {
	hostPort string
	// needsTLS says that it has registered with a scheme that asks for that.
	needsTLS bool
}

// parseAddresses returns the address of each backend in a value. Its errors do not
// repeat the value, which may hold a password.
func parseAddresses(value []byte) (addresses []address, _ error) {
	if len(value) > maxValue {
		return nil, errSize
	}
	texts := []string{string(bytes.TrimSpace(value))}
	if strings.HasPrefix(texts[0], "{") {
		texts = registered(value)
	}
	for _, text := range texts {
		hostPort, err := parseAddress(text)
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, address{hostPort, strings.HasPrefix(strings.ToLower(text), "https://")})
	}
	if len(addresses) == 0 {
		return nil, errForm
	}
	return addresses, nil
}

// parseAddress returns a host:port, and never anything else: Caddy would expand a
// placeholder in it, or dial a socket that it names.
func parseAddress(text string) (string, error) {
	if strings.Contains(text, "://") {
		u, err := url.Parse(text)
		if err != nil || schemePorts[u.Scheme] == "" {
			return "", errForm
		}
		if text = u.Host; u.Port() == "" {
			text = net.JoinHostPort(u.Hostname(), schemePorts[u.Scheme])
		}
	}
	host, _, err := net.SplitHostPort(text)
	if err != nil || len(host) > maxHost || !hostText.MatchString(host) || strings.Contains(text, "/") {
		return "", errForm
	}
	e, err := upstream.ParseEndpoint("http://"+text, false)
	if err != nil {
		return "", errForm
	}
	return e.Address, nil
}
