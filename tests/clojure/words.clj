;; Counts and sorts words with lazy sequences and persistent maps. Prints the nanoseconds per round once a second.
(require '[clojure.string :as string])
(import 'Pace 'Pace$Step)

(def text (string/join " " (map #(Long/toString (mod (* % %) 7919) 36) (range (* 5000 Pace/SIZE)))))

(defn commonest []
  (->> (string/split text #" ")
       (map string/upper-case)
       (group-by first)
       (mapcat (fn [[_ words]] (frequencies words)))
       (sort-by (juxt (comp - val) key))
       (take 10)
       doall))

(Pace/keep (first *command-line-args*) 1 (reify Pace$Step (run [_] (commonest))))
