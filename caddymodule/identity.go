package caddymodule

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/identity"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An Identity says as whom the proxy acts for callers that have a verified client certificate
// and no token. It takes either Username and Password, or Issuer.
type Identity struct {
	// Names are the certificates' common names. A * stands for any text, but a name with one
	// never matches "root". With Issuer, nor does it match the proxy's own user, or one with the root role.
	Names []string `json:"names"`

	// Username and Password are those of the etcd user as whom such callers act.
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`

	// Issuer signs a certificate for each caller, who then acts as the etcd user of its own name.
	// Whoever holds its key can act as any user, root included.
	Issuer *Issuer `json:"issuer,omitempty"`
}

// An Issuer is the PEM files of an authority that etcd trusts for its clients.
type Issuer struct {
	Cert string `json:"cert"`
	Key  string `json:"key"`
}

func (id *Identity) check() error {
	switch {
	case len(id.Names) == 0:
		return errors.New("it needs the common name of at least one certificate")
	case id.Issuer != nil && (id.Username != "" || id.Password != ""):
		return errors.New("it takes either username and password, or issuer")
	case id.Issuer == nil && (id.Username == "" || id.Password == ""):
		return errors.New("it needs username and password, or issuer")
	case id.Issuer != nil && (id.Issuer.Cert == "" || id.Issuer.Key == ""):
		return errors.New("issuer needs a certificate file and a key file")
	}
	return nil
}

func (id *Identity) rule() (identity.Rule, error) {
	if err := id.check(); err != nil {
		return identity.Rule{}, err
	}
	err := errors.Join(expandAll("names", id.Names), expand("username", &id.Username), expand("password", &id.Password))
	for _, name := range id.Names {
		// A common name may hold a comma, but at its end that is surely meant to separate.
		if name == "" || strings.HasSuffix(name, ",") {
			err = errors.Join(err, fmt.Errorf("%q is not a name; separate names with spaces only", name))
		}
	}
	rule := identity.Rule{Names: id.Names, As: upstream.Identity{User: id.Username, Password: id.Password}}
	if id.Issuer != nil {
		err = errors.Join(err, expand("issuer", &id.Issuer.Cert), expand("issuer", &id.Issuer.Key))
		rule.As.Issuer = upstream.Issuer(*id.Issuer)
	}
	return rule, err
}

func identityRules(all []*Identity) (*identity.Rules, error) {
	rules := make([]identity.Rule, len(all))
	for i, id := range all {
		if id == nil {
			return nil, errors.New("an entry is null")
		}
		var err error
		if rules[i], err = id.rule(); err != nil {
			return nil, err
		}
	}
	return identity.NewRules(rules)
}

// identities parses one "identity <name...> { ... }", and adds it to those before it.
func identities(to *[]*Identity) option {
	return option{repeats: true, parse: func(d *caddyfile.Dispenser) error {
		id := &Identity{Names: d.RemainingArgs()}
		*to = append(*to, id)
		line := d.Line()
		issuer := option{parse: func(d *caddyfile.Dispenser) error {
			files, err := arguments(d)
			if err != nil || len(files) != 2 {
				return errors.New("it takes a certificate file and a key file")
			}
			id.Issuer = &Issuer{files[0], files[1]}
			return nil
		}}
		if err := (options{"username": text(&id.Username), "password": text(&id.Password), "issuer": issuer}).parseBlock(d); err != nil {
			return err
		}
		if err := id.check(); err != nil {
			return lineError{fmt.Errorf("%w, at %s:%d", err, d.File(), line)}
		}
		return nil
	}}
}
