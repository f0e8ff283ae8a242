package console

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// maxKeyBytes bounds a key, a prefix or a name, in a request and in an answer.
const maxKeyBytes = 4 << 10

// A refusal is an error that is meant for the visitor. It says what to do.
type refusal struct {
	status  int
	Message string `json:"error"`
	// Needs is set if the visitor is not in.
	Needs wayIn `json:"needs,omitempty"`
	// Routine says that nothing has gone wrong, and that the form for Needs says all that Message does.
	Routine bool `json:"routine,omitempty"`
}

// A wayIn is what the page has to ask its visitor for.
type wayIn string

const (
	needsLink  wayIn = "link"
	needsLogin wayIn = "login"
)

func (r *refusal) Error() string { return r.Message }

func refuse(status int, format string, args ...any) *refusal {
	return &refusal{status: status, Message: fmt.Sprintf(format, args...)}
}

func busy(why string) *refusal {
	return refuse(http.StatusTooManyRequests, "%s Try again in a moment.", why)
}

// refusalOf keeps the text of other errors from the visitor. They are the mirror's, and may name
// etcd's addresses and users.
func refusalOf(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	return refuse(http.StatusServiceUnavailable, "The proxy's copy of the keys cannot be read now. Try again in a moment; the Overview says why if it lasts.")
}

func writeError(w http.ResponseWriter, err error) {
	r := refusalOf(err)
	if r.status == http.StatusTooManyRequests || r.status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "2")
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(r.status)
	_ = json.NewEncoder(w).Encode(r) // The visitor may have gone.
}

// writeJSON fails only before it has written anything.
func writeJSON(w http.ResponseWriter, answer any) error {
	body, err := json.Marshal(answer)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body) // The visitor may have gone.
	return nil
}

// A wireKey is a key as the page gets it: percent-encoded, so that it loses no byte and can go
// into a URL as it is. One over maxKeyBytes is cut, and ends in "…", which no other does.
type wireKey keyspace.Text

// toWire turns a query's escapes into a wireKey's.
var toWire = strings.NewReplacer("%2F", "/", "+", "%20", "~", "%7E")

// MarshalText implements encoding.TextMarshaler.
func (k wireKey) MarshalText() ([]byte, error) {
	text := toWire.Replace(url.QueryEscape(string(k[:min(len(k), maxKeyBytes)])))
	if len(k) > maxKeyBytes {
		text += "…"
	}
	return []byte(text), nil
}

// text returns a parameter of the query, which may hold any bytes.
func (c call) text(name string) (string, error) {
	// A parameter that Query would drop must not pass for one that was left out.
	query, err := url.ParseQuery(c.URL.RawQuery)
	if err != nil {
		return "", refuse(http.StatusBadRequest, "The query is not percent-encoded properly.")
	}
	value := query.Get(name)
	if len(value) > maxKeyBytes {
		return "", refuse(http.StatusBadRequest, "The console takes a %s of at most %d bytes. Use etcdctl for this one.", name, maxKeyBytes)
	}
	return value, nil
}

// required is text for a parameter that may not be empty.
func (c call) required(name string) (string, error) {
	value, err := c.text(name)
	if err == nil && value == "" {
		err = refuse(http.StatusBadRequest, "The query needs a %s.", name)
	}
	return value, err
}

// revision is 0 if the query has none.
func (c call) revision() (int64, error) {
	text, err := c.text("revision")
	if err != nil || text == "" {
		return 0, err
	}
	rev, err := strconv.ParseInt(text, 10, 64)
	if err != nil || rev < 1 {
		return 0, refuse(http.StatusBadRequest, "A revision is a whole number from 1.")
	}
	return rev, nil
}
