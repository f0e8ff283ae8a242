package caddymodule

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/dustin/go-humanize"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An Interval is a caddy.Duration that can also be "off", which is negative.
type Interval caddy.Duration

const off = `"off"`

// UnmarshalJSON accepts "off", and whatever caddy.Duration does.
func (i *Interval) UnmarshalJSON(b []byte) error {
	if bytes.Equal(b, []byte(off)) {
		*i = -1
		return nil
	}
	return (*caddy.Duration)(i).UnmarshalJSON(b)
}

// MarshalJSON writes "off", or nanoseconds.
func (i Interval) MarshalJSON() ([]byte, error) {
	if i < 0 {
		return []byte(off), nil
	}
	return json.Marshal(time.Duration(i))
}

// A Size is a number of bytes. In JSON it can also be a string such as "2MiB".
type Size int64

// UnmarshalJSON accepts a number, or a string with a unit.
func (s *Size) UnmarshalJSON(b []byte) (err error) {
	*s, err = parseSize(strings.Trim(string(b), `"`))
	return err
}

func parseSize(text string) (Size, error) {
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 {
		return 0, fmt.Errorf("%q is not a size such as 2MiB", text)
	}
	return Size(n), nil
}

// expand replaces an option's placeholders. One that is empty is an error: an
// unset variable must not quietly become the default, or the whole keyspace.
func expand(option string, value *string) error {
	expanded, err := caddy.NewReplacer().ReplaceOrErr(*value, true, false)
	if err != nil {
		return fmt.Errorf("%s: %w", option, err)
	}
	*value = expanded
	return nil
}

func expandAll(option string, values []string) error {
	for i := range values {
		if err := expand(option, &values[i]); err != nil {
			return err
		}
	}
	return nil
}

func expandChoice(option string, value *string, words ...string) error {
	if err := expand(option, value); err != nil {
		return err
	}
	if err := checkChoice(*value, words...); err != nil {
		return fmt.Errorf("%s: %w", option, err)
	}
	return nil
}

// expandURL also puts a member's address into the form in which etcd advertises
// it. secure is whether the address has a certificate to go with it.
func expandURL(option string, value *string, secure bool) error {
	if err := expand(option, value); err != nil || *value == "" {
		return err
	}
	e, err := upstream.ParseEndpoint(strings.TrimSpace(*value), secure)
	if err == nil && e.TLS != secure {
		err = fmt.Errorf("an https address and a cert in %s go together", strings.Replace(option, "_url", "_tls", 1))
	}
	if err == nil && option == "peer_url" && strings.HasSuffix(e.Address, ":2379") && !strings.Contains(*value, ":2379") {
		e.Address = strings.TrimSuffix(e.Address, "2379") + "2380"
	}
	if err != nil {
		return fmt.Errorf("%s: %w", option, err)
	}
	*value = e.String()
	return nil
}

// notNegative checks numeric options, whose zero means the default.
func notNegative(options map[string]int64) error {
	for option, n := range options {
		if n < 0 {
			return fmt.Errorf("%s is negative", option)
		}
	}
	return nil
}
