package account

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// A Name says who a client is: one of the kinds below, and the rest.
type Name string

// The kinds of Name, from the most telling to the least.
const (
	User = "user:"
	Cert = "cert:"
	IP   = "ip:"
)

// maxName bounds the memory of an account, whatever its client calls itself.
const maxName = 256

// NameOf returns a name that is valid UTF-8. A long one is cut, and ends in a digest of the whole.
func NameOf(kind, who string) Name {
	name := kind + who
	if len(name) > maxName {
		name = fmt.Sprintf("%s~%.8x", name[:maxName-17], sha256.Sum256([]byte(who)))
	}
	return Name(strings.ToValidUTF8(name, "?"))
}
